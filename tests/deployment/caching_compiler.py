"""A stand-in for `c++` that compiles the same kernel sources only once, wherever they lie.

python caching_compiler.py CACHE_FOLDER COMPILER ARGUMENT ... -o OUTPUT
"""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path


def key_of(source, arguments):
    """Hashes the arguments and every source and header beside `source`, but not their folder."""
    folder = source.parent
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".cpp", ".h"))
    contents = [(str(path.relative_to(folder)), path.read_text()) for path in files]
    flags = [argument.replace(str(folder), "") for argument in arguments]
    return hashlib.sha256(repr((contents, flags)).encode()).hexdigest()


def main(cache, *command):
    *arguments, output = command
    source = next((Path(each) for each in arguments if each.endswith(".cpp")), None)
    if source is None:  # linking
        return subprocess.call(command)
    cached = Path(cache, key_of(source, arguments))
    if not cached.exists() and (status := subprocess.call([*arguments, cached])):
        return status
    shutil.copy(cached, output)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
