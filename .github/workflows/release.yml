name: Build, gate and release

on:
  workflow_dispatch:
    inputs:
      manifest:
        description: The recipe
        default: glm-5.2-mi355x

permissions:
  contents: read
  packages: write
  id-token: write # keyless signing

concurrency: release

env:
  MANIFEST: ${{ inputs.manifest }}

jobs:
  candidate:
    runs-on: ubuntu-latest
    outputs:
      image: ${{ steps.publish.outputs.image }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/set-up
      - run: dayzero build "$MANIFEST"
      - id: publish
        name: Publish as a candidate
        run: |
          repository="ghcr.io/${GITHUB_REPOSITORY,,}"
          dayzero publish "$repository" "$MANIFEST" --candidate --sign --json > published.json
          echo "image=$repository@$(jq -r .digest published.json)" >> "$GITHUB_OUTPUT"

  smoke:
    needs: candidate
    runs-on: [self-hosted, linux, amd-gpu]
    timeout-minutes: 240
    env:
      IMAGE: ${{ needs.candidate.outputs.image }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/set-up
      - run: dayzero smoke --image "$IMAGE" --out reports/gate
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gate
          path: reports/gate

  # A failure is attached to the candidate, so that no other machine can release it on an older pass.
  record-failure:
    needs: [candidate, smoke]
    if: failure() && needs.smoke.result == 'failure'
    runs-on: ubuntu-latest
    env:
      IMAGE: ${{ needs.candidate.outputs.image }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/set-up
      - uses: actions/download-artifact@v4
        with:
          name: gate
          path: reports/gate
      - run: dayzero publish "${IMAGE%@*}" --image "$IMAGE" --candidate --report reports/gate/smoke.json --sign

  promote:
    needs: [candidate, smoke]
    runs-on: ubuntu-latest
    env:
      IMAGE: ${{ needs.candidate.outputs.image }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/set-up
      - uses: actions/download-artifact@v4
        with:
          name: gate
          path: reports/gate
      - run: dayzero promote "$IMAGE" --report reports/gate/smoke.json --sign
