"""A model reduced to the modules that hold weights, and to what grouping must know of each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import nn

from offload_disk.plan.records import Model

_LISTS = nn.ModuleList, nn.Sequential
_COMPILED_CHILD = "_orig_mod"  # of the wrapper that `torch.compile` returns


@dataclass(eq=False, slots=True)
class Node:
    """A module with weights at or below it."""

    path: str
    own: list[str]  # the weights that no child can bind
    children: list["Node"]
    hookable: bool  # it has a `forward`, or is the root
    is_list: bool  # its children are blocks
    is_table: bool
    nbytes: int  # from here down, as are the next three
    holds_list: bool
    largest_table: int
    largest_layer: int  # the most that stays together however far it is split, tables aside

    def weights(self) -> list[str]:
        return self.own + [name for child in self.children for name in child.weights()]

    def hooked(self) -> Iterator["Node"]:
        """The topmost nodes from here down that can be hooked."""
        if self.hookable:
            yield self
        else:
            for child in self.children:
                yield from child.hooked()


def build_tree(model: Model) -> Node | None:
    """The root's node, or `None` if the model has no weight to stream."""
    owned: dict[str, list[str]] = defaultdict(list)
    for name in model.sizes:
        owned[name.rpartition(".")[0]].append(name)
    tables, paths = _tables(model), modules_by_path(model.module)

    def below(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        # Not `named_children`, which hides the second name of a shared module.
        prefix = path + "." if path else ""
        return ((prefix + name, child) for name in module._modules if (child := paths.get(prefix + name)) is not None)

    def all_weights(path: str, module: nn.Module) -> list[str]:
        return owned.get(path, []) + [name for child in below(path, module) for name in all_weights(*child)]

    def visit(path: str, module: nn.Module, ancestors_own: list[str], is_block: bool, in_block: bool) -> Node | None:
        hookable = not path or has_forward(module)
        lists_blocks = isinstance(module, _LISTS)
        own: list[str] = []
        children: list[Node] = []
        if not module._modules and hookable:
            own += owned.get(path, ())
        elif _is_sealed(module) or ((is_block or in_block) and _is_compiled(module)):
            own += all_weights(path, module)
        else:
            binder = own if hookable else ancestors_own
            binder += owned.get(path, ())
            nodes = (visit(*child, binder, lists_blocks, is_block) for child in below(path, module))
            children = list(filter(None, nodes))
        if not own and not children:
            return None

        own_bytes = sum(model.sizes[name] for name in own)
        is_list = bool(children) and lists_blocks
        is_table = not children and len(own) == 1 and own[0] in tables
        table, layer = (own_bytes, 0) if is_table else (0, own_bytes)
        node = Node(path, own, children, hookable, is_list, is_table, own_bytes, is_list, table, layer)
        for child in children:
            node.nbytes += child.nbytes
            node.holds_list |= child.holds_list
            node.largest_table = max(node.largest_table, child.largest_table)
            node.largest_layer = max(node.largest_layer, child.largest_layer)
        return node

    return visit("", model.module, [], False, False)


def modules_by_path(root: nn.Module) -> dict[str, nn.Module]:
    """Every module under each of its names, but for the names that lead back to one of its own ancestors."""
    found: dict[str, nn.Module] = {}
    _walk("", root, (id(root),), found)
    return found


def _walk(path: str, module: nn.Module, line: tuple[int, ...], found: dict[str, nn.Module]) -> None:
    found[path] = module
    for name, child in module._modules.items():
        if child is not None and id(child) not in line:
            _walk(f"{path}.{name}" if path else name, child, (*line, id(child)), found)


def all_modules(root: nn.Module) -> list[nn.Module]:
    """Those of `root.modules()` in another order, in a tenth of the time."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def is_below(path: str, roots: Iterable[str]) -> bool:
    """Whether the module at `path` is one of `roots`, or inside one."""
    return any(not root or f"{path}.".startswith(f"{root}.") for root in roots)


def has_forward(module: nn.Module) -> bool:
    """Whether the module is ever called, rather than only holding others."""
    # Asked of the class, because hooks put a `forward` on instances and the groups must not change when they do.
    return type(module).forward is not nn.Module.forward or _COMPILED_CHILD in module._modules


def compiled_blocks(root: nn.Module) -> list[nn.Module]:
    """The blocks, and the blocks' children, that are compiled. A full graph cannot hold a hook, so none is split."""
    lists = (module for module in all_modules(root) if isinstance(module, _LISTS))
    blocks = (block for each in lists for block in each._modules.values() if block is not None)
    parts = (part for block in blocks for part in ((block,) if _is_compiled(block) else block._modules.values()))
    return list(dict.fromkeys(part for part in parts if part is not None and _is_compiled(part)))


def _is_compiled(module: nn.Module) -> bool:
    return (module._compiled_call_impl is not None or _COMPILED_CHILD in module._modules) and has_forward(module)


def _is_sealed(module: nn.Module) -> bool:
    """torch's own composite layers read their children's weights without calling them."""
    if isinstance(module, nn.Sequential) or not has_forward(module):
        return False
    homes = type(module).__module__, getattr(type(module).forward, "__module__", None) or ""
    return any(home.startswith(("torch.nn.modules.", "torch.nn.utils.")) for home in homes)


def _tables(model: Model) -> set[str]:
    """The weights that are only ever indexed by row."""
    tables = {
        f"{path}.weight".lstrip(".")
        for path, module in modules_by_path(model.module).items()
        if isinstance(module, nn.Embedding) and module.max_norm is None  # `max_norm` writes to the rows
    }
    used_whole = {first for name, first in model.ties.items() if name not in tables or first not in tables}
    return {name for name in tables if model.ties.get(name, name) not in used_whole}
