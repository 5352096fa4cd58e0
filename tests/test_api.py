"""The public names, and the shape of the package."""

import ast
import functools
import graphlib
import inspect
import re
from pathlib import Path

import pytest
from support import finish, python

import jgnnlimit as jg

ROOT = Path(__file__).parents[1]
LEVELS = ["_reductions", "_core", "_graphs", "_distributions", "_models", "_layers", "_pyg", "_limits", "_study"]
LEVELS += ["_training", "_theory", "_sizing", "_cli"]
PINNED = (ROOT / "tests/data/signatures.txt").read_text().splitlines()


def as_it_is(line):
    """The line of signatures.txt that today's code gives for the same name."""
    name = line.partition("(")[0]
    first, *rest = name.split(".")
    owner = functools.reduce(getattr, rest[:-1], getattr(jg, first))
    if rest and rest[-1] in getattr(owner, "__dataclass_fields__", ()):
        return name
    value = getattr(owner, rest[-1]) if rest else owner
    if "(" not in line:
        return name
    parameters = inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters
    bare = [parameter.replace(annotation=parameter.empty) for key, parameter in parameters.items() if key != "self"]
    return name + re.sub(r"<\w+ of <function (\w+) at \w+>>", r"\1", str(inspect.Signature(bare)))


def test_signatures_are_the_pinned_ones():
    assert list(map(as_it_is, PINNED)) == PINNED


def test_every_exported_name_is_pinned_and_in_the_reference():
    exported = {*jg.__all__, *(f"theory.{name}" for name in jg.theory.__all__)} - {"theory"}
    assert exported <= {line.partition("(")[0] for line in PINNED}
    reference = "".join(path.read_text("utf-8") for path in ROOT.glob("docs/api/*.md"))
    assert exported <= set(re.findall(r"^::: jgnnlimit\.(\S+)", reference, re.M))


def test_no_package_reads_anothers_underscored_attributes():
    for package in (ROOT / "jgnnlimit").glob("*/"):
        source = "".join(path.read_text("utf-8") for path in package.rglob("*.py"))
        read = set(
            re.findall(r"(?<!self)(?<!super\(\))\.(_[a-z]\w*)", re.sub(r"^ *(from|import) .*", "", source, flags=re.M))
        )
        defined = set(re.findall(r"(?:def |self\.|^    )(_[a-z]\w*)", source, re.M))
        documented = {"_replace", "_make", "_fields", "_asdict", "_flatten", "_exit", "_indices", "_values"}
        assert read - defined <= documented, package


def test_imports_point_one_way_and_stay_public():
    package = Path(jg.__file__).parent
    for level, name in enumerate(LEVELS):
        for path in (package / name).rglob("*.py"):
            source = path.read_text("utf-8")
            assert not set(re.findall(r"from jgnnlimit\.(\w+)", source)) & set(LEVELS[level + 1 :]), path
            assert not re.search(r"\b(jax|flax)\._", source), path
            assert name == "_pyg" or "import torch" not in source, path


def test_no_module_imports_itself_through_others():
    def dotted(path):
        return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")

    sources, imports = {dotted(path): path.read_text("utf-8") for path in ROOT.glob("jgnnlimit/**/*.py")}, {}
    for name, source in sources.items():
        statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
        wanted = [(f"{node.module}.{alias.name}", node.module) for node in statements for alias in node.names]
        imports[name] = {module if module in sources else owner for module, owner in wanted} & set(sources)
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(sources)


@pytest.mark.slow
def test_importing_changes_no_setting_and_starts_no_backend():
    # Setting the number of devices fails once a backend has started, as would jax.distributed.initialize.
    script = """
import jax
before = dict(jax.config.values)
import jgnnlimit, sys
assert "torch" not in sys.modules
print([name for name in before if before[name] != jax.config.values[name]])
jax.config.update("jax_num_cpu_devices", 2)
"""
    assert finish(python("-c", script)).strip() == "[]"
