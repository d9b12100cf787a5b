"""Olive's `GraphSurgeries`."""

from collections.abc import Callable

from .recipe_builder import RecipeBuilder
from .workflow import STRING, STRING_LIST, WorkflowSection

_NUMBER = {"type": "number"}
_GEMM_NOTE = (
    "MatMulAddToGemm became `cleanup`, which writes a Gemm where the input is a matrix. At a higher rank it keeps "
    "MatMul and Add, which give the same results."
)


def import_surgeries(section: WorkflowSection, builder: RecipeBuilder) -> None:
    for surgery in section.read_sections("surgeries"):
        name = surgery.require_value("surgeon", STRING)
        if importer := _SURGERY_IMPORTERS.get(name.lower()):
            importer(surgery, builder)
        else:
            surgery.omit_section(f"Burnish has no match for the surgeon {name}.", changes_model=True)


def _import_rename(surgery: WorkflowSection, builder: RecipeBuilder) -> None:
    old_names, new_names = (surgery.require_value(key, STRING_LIST) for key in ("old_names", "new_names"))
    if len(old_names) != len(new_names):
        raise surgery.create_error("`old_names` and `new_names` must be of one length")
    builder.add_pass("rename", **dict(zip(old_names, new_names, strict=True)))


def _import_mask_value(surgery: WorkflowSection, builder: RecipeBuilder) -> None:
    value, threshold = surgery.read_value("replacement", _NUMBER), surgery.read_value("threshold", _NUMBER)
    builder.add_pass("mask_value", value=value, threshold=threshold)


def _import_gemm(surgery: WorkflowSection, builder: RecipeBuilder) -> None:
    builder.add_pass("cleanup")
    builder.notes.append(_GEMM_NOTE)


def _create_pass_importer(name: str) -> Callable[[WorkflowSection, RecipeBuilder], None]:
    return lambda surgery, builder: builder.add_pass(name)


_SURGERY_IMPORTERS: dict[str, Callable[[WorkflowSection, RecipeBuilder], None]] = {
    "matmuladdtogemm": _import_gemm,
    "removeinitializerfrominputs": _create_pass_importer("freeze"),
    "renameinputs": _import_rename,
    "renameoutputs": _import_rename,
    "replaceattentionmaskvalue": _import_mask_value,
    **dict.fromkeys(("deduplicatenodes", "infershapes"), _create_pass_importer("cleanup")),
}
