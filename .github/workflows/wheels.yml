# Builds the wheels for a tag, and publishes them. This workflow has not run yet.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

jobs:
  linux:
    strategy:
      matrix:
        python: [cp310, cp311, cp312, cp313, cp314]
        machine:
          - {runner: ubuntu-24.04, arch: x86_64}
          - {runner: ubuntu-24.04-arm, arch: aarch64}
    runs-on: ${{ matrix.machine.runner }}
    # The image that torch's own wheels are built in, so that ours need no newer a system.
    container: quay.io/pypa/manylinux_2_28_${{ matrix.machine.arch }}
    steps:
      - uses: actions/checkout@v4
      - run: |
          export PATH=/opt/python/${{ matrix.python }}-${{ matrix.python }}/bin:$PATH
          pip install auditwheel build wheel
          python tools/wheels.py
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.python }}-${{ matrix.machine.arch }}
          path: dist/*.whl

  macos:
    strategy:
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    runs-on: macos-15
    env:
      MACOSX_DEPLOYMENT_TARGET: "14.0"
      _PYTHON_HOST_PLATFORM: macosx-14.0-arm64
      ARCHFLAGS: -arch arm64
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install build wheel && python tools/wheels.py
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.python }}-macos
          path: dist/*.whl

  publish:
    if: github.event_name == 'push'
    needs: [linux, macos]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      contents: read
      id-token: write
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
