"""Every public name says what it is for, and its examples run."""

import doctest
import enum
import importlib
import inspect
from functools import cached_property

import numpy as np
import pytest

import headrace as hr
from headrace import formats
from headrace import transforms as T

MODULES = ["headrace", "headrace.formats", "headrace.transforms", "headrace.caffe"]
PUBLIC = [(module, name) for module in MODULES for name in importlib.import_module(module).__all__]
PUBLIC += [("headrace", "DataLoader"), ("headrace", "zip")]  # `import *` leaves these out.


def is_ours(kind):
    return kind.__module__.partition(".")[0] == "headrace"


def has_docstring(value):
    """Those that Python supplies do not count: a builtin base's, or a dataclass's signature."""
    if isinstance(value, enum.Enum):
        return has_docstring(type(value))
    if not inspect.isclass(value):
        return bool(value.__doc__)
    return any(
        kind.__doc__ and not kind.__doc__.startswith(f"{kind.__name__}(")
        for kind in filter(is_ours, value.__mro__)
    )


def undocumented_members(kind):
    """A method or property may inherit its docstring from the one that it overrides."""
    for owner in filter(is_ours, kind.__mro__):
        for name, member in vars(owner).items():
            is_code = inspect.isfunction(member) or isinstance(
                member, property | cached_property | classmethod | staticmethod
            )
            versions = [getattr(base, name) for base in kind.__mro__ if name in vars(base)] if is_code else []
            if versions and not name.startswith("_") and not any(map(has_docstring, versions)):
                yield f"{owner.__module__}.{owner.__name__}.{name}"


@pytest.mark.parametrize("module", MODULES)
def test_each_public_name_method_and_property_has_a_docstring(module):
    module, missing = importlib.import_module(module), set()
    for name in module.__all__:
        if not has_docstring(value := getattr(module, name)):
            missing.add(name)
        if inspect.isclass(value):
            missing.update(undocumented_members(value))
    assert not missing, "\n".join(sorted(missing))


def value_of(module, name):
    if name == "DataLoader":
        pytest.importorskip("torch")
    return getattr(importlib.import_module(module), name)


@pytest.mark.parametrize(("module", "name"), PUBLIC)
def test_the_examples_in_docstrings_give_what_they_show(module, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value, names = value_of(module, name), {"hr": hr, "np": np, "formats": formats, "T": T}
    runner, report = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), []
    for examples in doctest.DocTestFinder().find(value, name, globs=names):
        runner.run(examples, out=report.append)
    assert not report, "".join(report)


@pytest.mark.parametrize(("module", "name"), PUBLIC)
def test_each_public_class_and_function_has_an_example(module, name):
    value = value_of(module, name)
    if inspect.isclass(value) or inspect.isfunction(value):  # Not a submodule, or a member of an enum.
        assert doctest.DocTestParser().get_examples(value.__doc__ or "")
