"""The files in which the amdgpu driver describes its GPUs."""

from builder.support.files import write_atomic

_MEMORY = 288 * 10**9


def write_gpus(folder, percents_used):
    """The topology in `folder/kfd`, with two CPUs first, and each GPU's memory in `folder/drm`."""
    files = {f"kfd/{node}/properties": "gfx_target_version 0\ndrm_render_minor 0\n" for node in (0, 1)}
    for index, percent in enumerate(percents_used):
        minor = 128 + 8 * index
        files[f"kfd/{index + 2}/properties"] = f"gfx_target_version 90500\ndrm_render_minor {minor}\n"
        files[f"drm/renderD{minor}/device/mem_info_vram_total"] = f"{_MEMORY}\n"
        files[f"drm/renderD{minor}/device/mem_info_vram_used"] = f"{_MEMORY * percent // 100}\n"
    for name, text in files.items():
        write_atomic(folder / name, text.encode())


def use_idle_gpu(folder, monkeypatch):
    """An idle MI355X as the driver lists it. Containers get a harmless device in the place of its own."""
    write_gpus(folder, [1])
    monkeypatch.setattr("builder.runners.gpus.KFD_TOPOLOGY", folder / "kfd")
    monkeypatch.setattr("builder.runners.gpus.DRM_DEVICES", folder / "drm")
    monkeypatch.setattr("builder.runners.container_settings.DEVICES", ("/dev/full",))
