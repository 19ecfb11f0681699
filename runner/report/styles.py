"""How an optimizer is named and drawn. That depends on its name alone, so it is the same in every figure."""

import zlib
from typing import Any

DASHED, DOTTED, LONG_DASH = (0, (4, 2)), (0, (1, 1.2)), (0, (9, 2))
DASH_DOT, TWO_DOTS = (0, (5, 1.5, 1, 1.5)), (0, (5, 1.5, 1, 1.5, 1, 1.5))

# Okabe and Ito's colours, then Paul Tol's. No 17 colours are distinct to every eye, so markers and lines differ too.
_STYLES: dict[str, tuple[str, str, str, Any]] = {
    "sf_normuon": ("SF-NorMuon", "#0072b2", "o", "-"),
    "sf_adamw": ("SF-AdamW", "#56b4e9", "P", DASH_DOT),
    "normuon": ("NorMuon", "#009e73", "^", LONG_DASH),
    "muon": ("Muon", "#999933", "v", DOTTED),
    "adamw": ("AdamW", "#000000", "D", DASHED),
    "sgd": ("SGD", "#999999", "p", TWO_DOTS),
    "foam": ("FOAM", "#d55e00", "s", "-"),
    "foam_plain": ("FOAM (plain)", "#882255", "<", DASHED),
    "foam_fixed_damping": ("FOAM (fixed damping)", "#44aa99", ">", DOTTED),
    "foam_no_refresh": ("FOAM (no refresh)", "#117733", "h", TWO_DOTS),
    "shampoo": ("Shampoo", "#e69f00", "d", DASH_DOT),
    "shampoo_residual": ("Shampoo (residual rule)", "#332288", "p", DOTTED),
    "soap": ("SOAP", "#cc79a7", "H", LONG_DASH),
    "sf_foam": ("SF-FOAM", "#cc3311", "*", DASH_DOT),
    "amuse": ("AMUSE", "#7a5195", "8", TWO_DOTS),
    "kl_soap": ("KL-SOAP", "#8c510a", "<", DOTTED),
    "ademamix": ("AdEMAMix", "#5f6f7f", ">", LONG_DASH),
    # The variants that the studies compare.
    **dict.fromkeys(
        ["sf_normuon, decay at y", "sf_adamw, decay at z", "no row normalisation"], ("", "#aa4499", "s", DASHED)
    ),
    "adamw, wsd": ("", "#888888", "d", DASH_DOT),
    "normuon, wsd": ("", "#999933", "v", DASH_DOT),
    "normuon, moving average": ("", "#e69f00", "h", "-"),
    **dict.fromkeys(["sf_normuon, no decay", "sf_adamw, no decay", "no momentum"], ("", "#997700", "v", DOTTED)),
}
_ACRONYMS = {"wsd": "WSD"}
_FALLBACK_COLOURS = ["#aa4499", "#cc6677", "#6699cc", "#ee7733", "#997700", "#33bbee", "#ee3377"]
_FALLBACK_MARKERS = "os^vDP<>dph"  # no cross, which marks divergence
_FALLBACK_LINES = [DOTTED, DASH_DOT, LONG_DASH, TWO_DOTS]


def get_display_name(name: str) -> str:
    """A variant such as "adamw, cosine" keeps what follows the comma."""
    optimizer, comma, variant = name.partition(", ")
    return (_get_style(optimizer)[0] or optimizer) + comma + _ACRONYMS.get(variant, variant)


def get_marker_style(name: str) -> dict[str, Any]:
    _, colour, marker, _ = _get_style(name)
    return {"color": colour, "marker": marker}


def get_line_style(name: str) -> dict[str, Any]:
    return get_marker_style(name) | {"linestyle": _get_style(name)[3]}


def _get_style(name: str) -> tuple[str, str, str, Any]:
    checksum = zlib.crc32(name.encode())
    choices: list[Any] = [_FALLBACK_COLOURS, _FALLBACK_MARKERS, _FALLBACK_LINES]
    colour, marker, line = (values[checksum % len(values)] for values in choices)
    return _STYLES.get(name.removesuffix(", cosine"), ("", colour, marker, line))
