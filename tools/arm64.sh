#!/usr/bin/env bash
# arm64.sh FOLDER: unpack Debian's Python for arm64, and the wheels that tests/cpu needs, into FOLDER.
# FOLDER/launcher/python then runs it under QEMU (Debian's qemu-user-static). Nothing outside FOLDER changes.
set -euo pipefail
root=$(realpath --canonicalize-missing "$1")
cd "$(dirname "$0")/.."
mkdir -p "$root"/apt/{lists,archives}/partial

# With a state of its own, apt takes every dependency to be missing, and needs no root.
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
    -o Dir::State="$root/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$root/apt" -o Debug::NoLocking=1)
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6
for package in "$root"/apt/archives/*.deb; do
    dpkg-deb --extract "$package" "$root"
done
rm -r "$root/apt"
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib" # from Debian 13, no package makes it

version=$(readlink "$root/usr/bin/python3")
platforms=(--platform=manylinux2014_aarch64 --platform=manylinux_2_{26,27,28}_aarch64)
.venv/bin/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' |
    .venv/bin/python -m pip install --quiet --upgrade --only-binary=:all: "${platforms[@]}" --python-version="${version#python}" \
        --target="$root/usr/lib/python3/dist-packages" --requirement=/dev/stdin hypothesis pytest
# Where the two Pythons have one version, this spares the slow one from parsing its library.
.venv/bin/python -m compileall -qq "$root/usr/lib/$version" || true

# Python takes its own path from its first argument, so the processes that it starts are emulated too.
# It lies two folders down, or it would take an enclosing virtual environment for its own.
mkdir -p "$root/launcher"
cat >"$root/launcher/python" <<END
#!/bin/sh
export PYTHONHOME='$root/usr' PYTHONDONTWRITEBYTECODE=
exec qemu-aarch64-static -L '$root' -cpu neoverse-n1 -0 "\$0" '$root/usr/bin/python3' "\$@"
END
chmod +x "$root/launcher/python"
