#!/usr/bin/env bash
# Puts Windows' own Python, torch and our dependencies in the given folder, for Wine to run.
# It needs wine, micromamba and binutils, and a Python with pip as its second argument.
set -euo pipefail
home=$1 python=$2
[ ! -e "$home/ready" ] || exit 0

micromamba create -q -y -p "$home/python" --platform win-64 -c conda-forge python=3.11
install=("$python" -m pip install --quiet --no-compile --only-binary=:all: --platform win_amd64
  --python-version 3.11 --target "$home/python/Lib/site-packages")
mapfile -t ours < <("$python" -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")')
# pip judges a dependency's conditions by this machine, and would ask for Linux's CUDA packages.
"${install[@]}" "${ours[@]}" colorama numpy filelock fsspec networkx sympy typing-extensions
"${install[@]}" --no-deps torch==2.13.0

export WINEPREFIX=$home/prefix WINEDEBUG=-all
wine wineboot --init
wine winecfg -v win10
# Wine 8 lacks the library from which Rust's extension modules take random numbers.
printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$home/random.def"
ld -m i386pep --dll -e 0 -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll" "$home/random.def"
touch "$home/ready"
