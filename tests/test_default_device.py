"""No tensor that the package creates depends on `torch.set_default_device`."""

import ast

from .jobs import REPO_ROOT

FACTORIES = {
    *("arange", "empty", "empty_strided", "eye", "full", "linspace", "ones", "rand", "randint", "randn", "randperm"),
    *("as_tensor", "asarray", "from_file", "scalar_tensor", "tensor", "zeros"),
}


def test_every_tensor_factory_call_names_its_device():
    names = {f"torch.{name}" for name in FACTORIES}
    calls_without_device = [
        f"{path.relative_to(REPO_ROOT)}:{node.lineno}"
        for path in (REPO_ROOT / "distgemm").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in names
        and not {"device", None} & {keyword.arg for keyword in node.keywords}
    ]
    assert calls_without_device == []
