# Builds the wheels, then tests each kind on a machine of its own. This workflow has been linted, and has never run.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "cibuildwheel>=4,<5"
      - run: cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist
      - name: Install the wheel
        run: pip install "$(echo dist/*-cp312-*.whl)[dev]"
      - name: Check the native kernels
        run: mtp selfcheck --backend cpu
      - name: Check MLX, and race its own engines
        if: runner.os == 'macOS'
        run: |
          pip install mlx-vlm
          mtp selfcheck --backend mlx --report selfcheck.json
      - name: Run the tests
        if: ${{ !cancelled() }}
        run: pytest -n auto -m "not thorough"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        with:
          name: selfcheck
          path: selfcheck.json
