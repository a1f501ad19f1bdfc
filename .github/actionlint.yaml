self-hosted-runner:
  labels: [cuda, ascend, kubernetes]
