# The runner's kubectl leads to a cluster with KubeRay and two Ascend A3 nodes. The runner has the
# nodes' architecture, and its docker may push to the repository that ASCEND_IMAGE names.
name: Two-node RayJob
on:
  schedule:
    - cron: "47 20 * * *"
  workflow_dispatch:
concurrency: rayjob
permissions:
  contents: read
jobs:
  ppo:
    if: vars.ASCEND_IMAGE != ''
    runs-on: [self-hosted, kubernetes]
    timeout-minutes: 420
    env:
      IMAGE: ${{ vars.ASCEND_IMAGE }}:${{ github.sha }}
    steps:
      - uses: actions/checkout@v5
      - name: Build this commit's image
        run: |
          docker build -f ci/stacks/ascend.Dockerfile --build-arg TAG=v0.23.0-a3 -t "$IMAGE" .
          docker push "$IMAGE"
      - run: >-
          hatch run galley submit qwen3/ppo-qwen3-0.6b-2n8d-fsdp run.steps=3
          "run.dir=runs/rayjob-$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT"
          --kuberay --hardware=ascend-a3 --image="$IMAGE"
          --queue-minutes=60 --deadline-minutes=240 > rayjob.yaml
      - run: ci/rayjob run rayjob.yaml
      - if: always()
        run: ci/rayjob clean rayjob.yaml
