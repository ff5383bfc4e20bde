"""What Python runs first under `anymul run`: it accelerates each array library once the program imports it.

Until then it imports nothing of anymul, which would import NumPy, and little else, since a module that is
loaded now hides one of the program's own with that name.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from anymul.api.profile import Profile

_LIBRARIES = ("numpy", "cupy", "torch")
_FOLDER = os.path.dirname(os.path.abspath(__file__))


class _Finder:
    """An import hook that acts when the outermost import of a library, or of anymul, has ended."""

    def __init__(self, is_profiled: bool) -> None:
        self._is_profiled, self._waiting = is_profiled, list(_LIBRARIES)
        self._profile: Profile | None = None
        self._loaded: dict[int, list[str]] = {}  # by each thread that is within a watched import
        self._process, self._start = os.getpid(), time.perf_counter()

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in (*self._waiting, "anymul"):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader:
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def load(self, loader: Any, module: ModuleType) -> None:
        """Run a watched module. Libraries import each other, and none is touched while one is half loaded."""
        thread = _thread.get_ident()
        is_outermost = thread not in self._loaded
        loaded = self._loaded.setdefault(thread, [])
        try:
            loader.exec_module(module)
            loaded.append(module.__name__)
        finally:
            if is_outermost:
                try:
                    for name in loaded:  # which grows if anymul imports another
                        self.accelerate(name)
                finally:
                    del self._loaded[thread]

    def accelerate(self, name: str) -> None:
        """Accelerate a library. If that cannot be done here, say so and let the program run without."""
        if name not in self._waiting:
            return
        self._waiting.remove(name)
        # The command may have found anymul in the folder that it was run from.
        sys.path.append(root := os.path.dirname(os.path.dirname(os.path.dirname(_FOLDER))))
        try:
            from anymul.api.acceleration import Acceleration
            from anymul.api.profile import Profile

            self._profile = self._profile or (Profile() if self._is_profiled else None)
            Acceleration([name], self._profile).__enter__()
        except Exception as error:
            print(f"anymul: {name} is not accelerated: {error}", file=sys.stderr)
        finally:
            del sys.path[len(sys.path) - 1 - sys.path[::-1].index(root)]

    def report(self) -> None:
        if os.getpid() == self._process:  # and not a forked child
            elapsed = time.perf_counter() - self._start
            lines = self._profile.report(elapsed) if self._profile else ["no array library was imported"]
            print("anymul: " + "\n".join(lines), file=sys.stderr)


class _Loader:
    """A module's own loader, run through the finder."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._finder.load(self._loader, module)


def _start() -> None:
    """Leave the environment and `sys.path` as `python` would have had them, and add the import hook."""
    mode = os.environ.pop("ANYMUL_RUN")
    if paths := os.environ.pop("PYTHONPATH").partition(os.pathsep)[2]:
        os.environ["PYTHONPATH"] = paths
    sys.path.remove(_FOLDER)
    finder = _Finder(is_profiled=mode == "profile")
    sys.meta_path.insert(0, finder)
    if mode == "profile":
        atexit.register(finder.report)
    for name in filter(sys.modules.get, _LIBRARIES):  # which a .pth file has imported
        finder.accelerate(name)

    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the one that this has hidden
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = this


if __name__ == "sitecustomize":
    _start()
