#!/usr/bin/env bash
# Builds for aarch64 on an x86-64 Debian machine, and runs the given tests under qemu.
# It needs the packages g++-aarch64-linux-gnu, qemu-user, mmdebstrap and ninja-build.
set -euo pipefail
torch=$1 work=$PWD/build/arm
shift
mkdir -p "$work"
[ -d "$work/root" ] || mmdebstrap -q --variant=extract --arch=arm64 --include=python3.11,libpython3.11-dev,libstdc++6 \
  bookworm "$work/root"
[ -d "$work/packages" ] || uv pip install -q --target "$work/packages" --python-version 3.11 \
  --python-platform aarch64-manylinux_2_35 "torch==$torch" numpy ninja "setuptools>=77" pytest hypothesis expecttest

# torch's libraries read the CPU's description, and crash on the host's. qemu shows them these files instead.
identity=$work/root/sys/devices/system/cpu/cpu0/regs/identification
mkdir -p "$identity" "$work/root/proc"
echo 0x00000000414fd0c1 > "$identity/midr_el1"
printf 'processor\t: %s\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd0c\n\n' \
  $(seq 0 $(($(nproc --all) - 1))) > "$work/root/proc/cpuinfo"

python=(qemu-aarch64 -cpu neoverse-n1 -L "$work/root" "$work/root/usr/bin/python3.11")
export PYTHONPATH=$work/packages TORCH_RAGGED_CUDA=0 TORCH_RAGGED_EMULATOR=0
unset PYTHONDONTWRITEBYTECODE  # compiling torch's Python files takes long here
mkdir -p "$work/include/aarch64-linux-gnu"
ln -sf "$work/root/usr/include/aarch64-linux-gnu/python3.11" "$work/include/aarch64-linux-gnu"
# The emulated Python starts the host's ninja and cross compiler, which run at full speed.
CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ CPATH=$work/root/usr/include/python3.11:$work/include \
  PATH=/usr/bin:$PATH "${python[@]}" setup.py -q build --build-base "$work/build" --build-lib "$work/lib"

neon=$(aarch64-linux-gnu-objdump -d "$work"/build/temp*/csrc/cpu/vector/default.o | grep -cE 'fmla\s+v[0-9]+\.4s')
echo "The vector kernels have $neon NEON multiply-adds of four floats."

cd test
export PYTHONPATH=$work/lib:$PYTHONPATH
"${python[@]}" -c 'import re; exec(re.findall(r"```python\n(.*?)```", open("../README.md").read(), re.DOTALL)[0])'
"${python[@]}" -m pytest -q -m "not large and not compiles" -k "not emulated" "$@"
