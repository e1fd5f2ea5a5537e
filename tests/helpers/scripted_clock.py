import re
import threading
import time
from types import SimpleNamespace

import requests

from builder.runners.server.client import Server


def use_scripted_clock(monkeypatch):
    """The client's clock jumps to when the script says a chunk is due, so this machine's load decides no test.

    Only the clock is replaced: what the client makes of its readings is still tested.
    """
    thread = threading.local()
    read_chunks, send = requests.Response.iter_content, Server._send

    def sending(server, *arguments, **options):
        thread.sent = getattr(thread, "last_reading", None)
        return send(server, *arguments, **options)

    def chunks(response, *arguments, **options):
        for data in read_chunks(response, *arguments, **options):
            due = re.findall(rb'"due": ([\d.e-]+)', data) if response.url.endswith("/generate") else []
            thread.scripted = thread.sent + float(due[-1]) if due and thread.sent else None
            yield data

    def perf_counter():
        scripted, thread.scripted = getattr(thread, "scripted", None), None
        thread.last_reading = scripted or time.perf_counter()
        return thread.last_reading

    monkeypatch.setattr(Server, "_send", sending)
    monkeypatch.setattr(requests.Response, "iter_content", chunks)
    monkeypatch.setattr(
        "builder.runners.server.client.time", SimpleNamespace(perf_counter=perf_counter, sleep=time.sleep)
    )
