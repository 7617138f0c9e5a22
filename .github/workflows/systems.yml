# What Linux on x86-64 cannot show. `.ci/run` has the whole suite.
name: systems
on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
permissions:
  contents: read

jobs:
  fit-and-use:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run: {shell: bash}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: constraints.txt
      - run: pip install -c constraints.txt '.[cpu]'
      - run: eyespot doctor
      - name: Fit, and fit again in place of that model
        run: |
          eyespot demo --set on_atlas.ladder.steps=20 --set on_atlas.gan.steps=20
          eyespot demo --set on_atlas.ladder.steps=30 --set on_atlas.gan.steps=20
      - name: Use it and change it
        run: |
          moth=runs/demo/specimens/images/moth0000.png
          eyespot encode runs/demo "$moth" --out codes.csv
          eyespot measure runs/demo "$moth" --out traits.csv
          eyespot index add runs/demo tests/format/1/moth0000.png
          eyespot index compact runs/demo
          eyespot search runs/demo "$moth" --swap red blue
      - name: Search beside torch, in a model of the first format
        run: >-
          python -P -c "import torch, eyespot; torch.ones(999, 999).sum();
          assert eyespot.load('tests/format/1/model').search('tests/format/1/moth0000.png')"
