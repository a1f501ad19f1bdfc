name: Title
on:
  pull_request:
    types: [opened, edited, reopened, synchronize]
permissions:
  contents: read
jobs:
  title:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - env:
          TITLE: ${{ github.event.pull_request.title }}
        run: python3 ci/pull_request.py title "$TITLE"
