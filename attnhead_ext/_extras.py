"""Optional dependencies."""

from importlib.util import find_spec


def require(extra: str, *packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise ImportError(
                f"this needs {package}, which `pip install 'attnhead_ext[{extra}]'` installs"
            )
