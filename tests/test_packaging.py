import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    found = {
        ".".join((package, *marker.parent.relative_to(ROOT / directory).parts))
        for package, directory in listed["package-dir"].items()
        for marker in (ROOT / directory).rglob("__init__.py")
    }
    assert found == set(listed["packages"])


def test_passes_know_nothing_of_the_engine():
    for module in (ROOT / "passes").rglob("*.py"):
        assert "burnish.engine" not in module.read_text(encoding="utf-8"), module
