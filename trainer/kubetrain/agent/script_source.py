"""What a script's text tells before it runs: which library it trains with, and what can be imported ahead of it."""

import ast
import re
import sys
from pathlib import Path

_SAFE_TO_FORK = {
    *("torch", "torchvision", "torchmetrics", "numpy", "safetensors", "tqdm", "kubetrain"),
    *("transformers", "accelerate", "peft", "trl", "datasets", "lightning", "pytorch_lightning"),
    *sys.stdlib_module_names,
}
_TRAINS_WITH = {
    "transformers": re.compile(r"(transformers|trl)\.(\w+\.)*\w*Trainer"),
    "lightning": re.compile(r"(lightning|pytorch_lightning)\.(\w+\.)*(Trainer|LightningCLI)"),
}
_SETS_UP_THE_COMPILER = re.compile(rb"TORCH_?(DYNAMO|INDUCTOR|COMPILE|LOGS)")


class ScriptSource:
    """One that cannot be parsed tells nothing. Python will say what is wrong with it."""

    def __init__(self, path: Path) -> None:
        self._path, self._text, self._tree = path, b"", ast.Module([], [])
        try:
            self._text = path.read_bytes()
            self._tree = ast.parse(self._text)
        except (OSError, SyntaxError, ValueError):
            return

    @property
    def opens_a_session(self) -> bool:
        return "kubetrain.Session" in self._imported_names()

    @property
    def framework(self) -> str | None:
        names = self._imported_names()
        return next((each for each, pattern in _TRAINS_WITH.items() if any(map(pattern.fullmatch, names))), None)

    @property
    def may_set_up_the_compiler(self) -> bool:
        """By variables that torch's compiler reads when it is imported."""
        return bool(_SETS_UP_THE_COMPILER.search(self._text))

    def leading_imports(self) -> ast.Module:
        """Up to its first other statement or unknown module, as that may set a variable that a later import reads."""
        imports: list[ast.stmt] = []
        for node in self._tree.body[ast.get_docstring(self._tree) is not None :]:
            modules = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            modules += [node.module] if isinstance(node, ast.ImportFrom) and node.module and not node.level else []
            if not (modules and all(self._is_safe(each.partition(".")[0]) for each in modules)):
                break
            imports.append(node)
        return ast.Module(imports, [])

    def _is_safe(self, package: str) -> bool:
        own = self._path.resolve().parent / package
        return package in _SAFE_TO_FORK and not ((own / "__init__.py").exists() or own.with_suffix(".py").exists())

    def _imported_names(self) -> set[str]:
        """In full, such as `lightning.Trainer` for `L.Trainer`."""
        nodes, bound = list(ast.walk(self._tree)), dict[str, str]()
        for node in nodes:
            if isinstance(node, ast.Import):
                bound |= {each.asname or each.name: each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                bound |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
        used = [(ast.unparse(each.value), each.attr) for each in nodes if isinstance(each, ast.Attribute)]
        return {*bound.values(), *(f"{bound[owner]}.{name}" for owner, name in used if owner in bound)}
