"""The notice at the top of the copied model card."""

import re

from mxfp4_moe_plugin.checkpoint.scheme import METHOD

CARD = "README.md"
_FRONT_MATTER = re.compile(
    rb"(\xef\xbb\xbf)?(\s*---[ \t]*\r?\n(.*?\n)??---[ \t]*(\r?\n|\Z))?", re.S
)
_MARK = "<!-- mxfp4-moe: {} -->\n"
_LAYOUT_NOTICE = re.compile(_MARK.format("layout").encode() + rb"> [^\n]*\n\n")


def has_notices(card: bytes) -> bool:
    return any(_MARK.format(kind).encode() in card for kind in ("quantised", "layout"))


def with_notices(card: bytes, quantised: int, layers: int, layout: str) -> bytes:
    """`quantised` of the model's `layers` of routed experts have just become MXFP4.

    An earlier notice of quantising stays true, and one of the layout is replaced.
    """
    notices = ""
    if quantised:
        notices += _MARK.format("quantised") + (
            "> **These are not the original weights.** `mxfp4-moe convert` rounded the routed "
            f"experts of {quantised} of {layers} layers to MXFP4, without calibration. That is "
            "lossy, so results reported below may not hold.\n\n"
        )
    if layout != "plain":
        notices += _MARK.format("layout") + (
            "> **The routed experts are shuffled.** `mxfp4-moe convert` put them in AITER's "
            "layout, which changes no value. Serving them needs mxfp4-moe-plugin and "
            f"`--quantization {METHOD}`.\n\n"
        )
    card = _LAYOUT_NOTICE.sub(b"", card)
    front = _FRONT_MATTER.match(card)  # the hub reads it only at the very start
    assert front is not None
    if notices and front[2] and not front[4]:
        notices = f"\n{notices}"
    return front[0] + notices.encode() + card[front.end() :]
