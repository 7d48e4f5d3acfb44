"""Find a page's formulas, however they are published, and give each once as LaTeX."""

import re
import unicodedata
from collections.abc import Iterator

from turbohtml import Element, Text, parse_fragment

FORMULA = "tex-formula"  # The tag of the element that takes a formula's place.

_SOURCES = "script[type^='math/']"
_PICTURES = (
    "img:is(.latex,.tex,.math,.ql-img-inline-formula,.ql-img-displayed-equation,[src*='codecogs.com'])"
)
# Each of these holds one formula, often twice: drawn for the eye, and as MathML for screen readers.
_WRAPPERS = (
    "math,mjx-container,.katex,.katex-display,.mwe-math-element,.MathJax,.MathJax_Display,.MathJax_SVG,"
    ".MathJax_SVG_Display,.MathJax_CHTML,.MJXc-display,.MathJax_MathML,.MathJax_Preview"
)
# These hold LaTeX that a script has yet to draw, or else one of the wrappers.
_UNDRAWN = ".math,.arithmatex,.math-container"
# A search for these finds all of the above, in a fraction of the time.
_CANDIDATES = "math,mjx-container,script[type],img,[class*=ath],[class*=atex],.MJXc-display"
_DISPLAYED = (
    "[display=block],[display=true],[type*='mode=display'],.katex-display,.MathJax_Display,.MathJax_SVG_Display,"
    ".MJXc-display,.mwe-math-fallback-image-display,.ql-img-displayed-equation,div.math,div.arithmatex,.math.display"
)
_DELIMITED = re.compile(r"\\\(((?:[^\\]|\\[^()])++)\\\)|\\\[((?:[^\\]|\\[^\[\]])++)\\\]")
_WHOLLY_DELIMITED = re.compile(r"(\$\$|\\\[|\$|\\\()(.*?)(?:\$\$|\\\]|\$|\\\))", re.DOTALL)
_STYLED = re.compile(r"\{\\(?:display|text)style\s(.*)\}", re.DOTALL)
_COMMENT = re.compile(r"(?<!\\)%.*")

_SHAPES = {
    "msup": "{0}^{{{1}}}",
    "msub": "{0}_{{{1}}}",
    "msubsup": "{0}_{{{1}}}^{{{2}}}",
    "munderover": "{0}_{{{1}}}^{{{2}}}",
    "munder": "{0}_{{{1}}}",
    "mover": r"\overset{{{1}}}{{{0}}}",
    "mfrac": r"\frac{{{0}}}{{{1}}}",
    "mroot": r"\sqrt[{1}]{{{0}}}",
}
_SCRIPTED = ("msup", "msub", "msubsup", "munderover", "munder")
_ACCENTS = {
    **{"^": "hat", "ˆ": "hat", "~": "tilde", "˜": "tilde", "¯": "overline", "‾": "overline", "―": "overline"},
    **{"→": "vec", "\u20d7": "vec", "˙": "dot", "¨": "ddot", "⏞": "overbrace"},
}
_FONTS = {"bold": "mathbf", "double-struck": "mathbb", "script": "mathcal", "fraktur": "mathfrak"}
_FUNCTIONS = re.compile(r"(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|log|ln|exp|lim|max|min|sup|inf|det|gcd|dim")
_COMMANDS = """
    α alpha β beta γ gamma δ delta ε varepsilon ϵ epsilon ζ zeta η eta θ theta ι iota κ kappa λ lambda
    μ mu ν nu ξ xi π pi ρ rho σ sigma τ tau υ upsilon φ varphi ϕ phi χ chi ψ psi ω omega Γ Gamma Δ Delta
    Θ Theta Λ Lambda Ξ Xi Π Pi Σ Sigma Φ Phi Ψ Psi Ω Omega ∑ sum ∏ prod ∫ int ∮ oint ∂ partial ∇ nabla
    ∞ infty ± pm ∓ mp × times ÷ div ⋅ cdot · cdot ∘ circ ≤ leq ≥ geq ≠ neq ≈ approx ≡ equiv ∼ sim
    ∝ propto ∈ in ∉ notin ⊂ subset ⊆ subseteq ∪ cup ∩ cap ∅ emptyset ∀ forall ∃ exists ¬ neg ∧ wedge
    ∨ vee → to ← leftarrow ⇒ Rightarrow ⇔ Leftrightarrow ↦ mapsto … ldots ⋯ cdots ⟨ langle ⟩ rangle
    ⊗ otimes ⊕ oplus ℏ hbar ℓ ell ′ prime \\ backslash
""".split()  # noqa: SIM905
_SYMBOLS = str.maketrans(
    {sign: f"\\{name} " for sign, name in zip(_COMMANDS[::2], _COMMANDS[1::2], strict=True)}
    | {sign: f"\\{sign}" for sign in "{}%#&$_"}
    | {"−": "-", **dict.fromkeys("\u2061\u2062\u2063\u2064", "")}
)
_NEEDLESS_SPACE = re.compile(r"(\\[a-zA-Z]+) (?![a-zA-Z])")
_ATOM = re.compile(r"\\[a-zA-Z]+ ?|[\d.]+|\\?.")


def mark_formulas(body: Element) -> None:
    """Replace each formula by an element `FORMULA` that holds its LaTeX between dollar signs."""
    wanted = f"{_SOURCES},{_PICTURES},{_WRAPPERS},{_UNDRAWN}"
    found = [node for node in body.select(_CANDIDATES) if node.matches(wanted)]
    done: set[Element] = set()
    for node in found:
        if node in done or (
            node.tag != "script" and node.closest("pre,code") and not node.matches(_WRAPPERS)
        ):
            continue
        if _is_drawn_from_next(node):
            done.update(node.iter_elements())
            node.extract()
        elif latex := _latex(node):
            done.update(node.iter_elements())
            is_block = node.matches(_DISPLAYED) or node.select_one(_DISPLAYED) is not None
            node.replace_with(_formula(latex, is_block))


def _formula(latex: str, is_block: bool) -> Element:
    if delimited := _WHOLLY_DELIMITED.fullmatch(latex := latex.strip()):
        latex, is_block = delimited[2], is_block or delimited[1] in ("$$", "\\[")
    if styled := _STYLED.fullmatch(latex):  # Wikipedia wraps every formula so.
        latex = styled[1]
    # On one line, a comment would swallow all that follows it.
    latex = " ".join((_COMMENT.sub("", latex) if "\n" in latex else latex).split())
    sign = "$$" if is_block else "$"
    return Element(FORMULA, None, [Text(f"{sign}{latex}{sign}" if latex else "")])


def mark_delimited(body: Element, html: str) -> None:
    """Mark the formulas that stand in plain text, if the page loads a script that would find them."""
    if not _DELIMITED.search(body.text) or not re.search("(?i)mathjax|katex", html):
        return
    for node in [node for node in body.descendants if isinstance(node, Text)]:
        if not _DELIMITED.search(node.data):
            continue
        if node.parent and not node.parent.closest(f"pre,code,kbd,samp,tt,{FORMULA}"):
            first, *parts = _DELIMITED.split(node.data)
            nodes: list[Element | Text] = [Text(first)]
            for inline, block, after in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
                nodes += [_formula(inline or block, inline is None), Text(after)]
            node.replace_with(*nodes)


def _is_drawn_from_next(node: Element) -> bool:
    """Tell MathJax 2's preview and drawing, which stand before the script that has the source."""
    if not (node.attr("class") or "").startswith(("MathJax", "MJXc", "mjx-chtml")):
        return False
    after = next(
        (each for each in node.next_siblings if isinstance(each, Element) or each.text.strip()), None
    )
    if not isinstance(after, Element):
        return False
    return after.matches(_SOURCES) or (node.has_class("MathJax_Preview") and after.matches(_WRAPPERS))


def _latex(node: Element) -> str:
    """Return the author's own LaTeX if the page has it, or else that of the MathML."""
    if node.tag == "img":
        return node.attr("alt") or ""
    if node.tag == "script":
        return _from_markup(node.text) if "mml" in (node.attr("type") or "") else node.text
    if not node.matches(_WRAPPERS):
        return _undrawn(node)
    if source := node.select_one("annotation[encoding*=tex i]:not([encoding^='text/' i])"):
        return source.text
    if math := node if node.tag == "math" else node.select_one("math"):
        return math.attr("alttext") or _converted(math)
    if held := node if node.attr("data-mathml") else node.select_one("[data-mathml]"):
        return _from_markup(held.attr("data-mathml") or "")
    if picture := node.select_one("img[alt]"):
        return _latex(picture)
    if node.tag == "mjx-container":
        return _converted(node)
    return node.text.replace("\u200b", "")


def _undrawn(node: Element) -> str:
    """Return the LaTeX in an element whose class says "math", as that of a school subject may too."""
    for number in node.select(".eqno"):
        node.insert_before(Text(number.extract().text.rstrip("#¶\uf0c1")))
    if picture := node.select_one(":scope>p>img[alt]:only-child"):
        return _latex(picture)
    text = node.text.strip()
    if node.select_one(":not(br)") or text.count("$") > 4 or text.count("\\(") > 1:
        return ""
    is_latex = _WHOLLY_DELIMITED.fullmatch(text) or re.search(r"\\[a-zA-Z]|[\^_=]", text)
    return text if is_latex else ""


def _from_markup(mathml: str) -> str:
    # Only the page's own depth has been checked.
    root = parse_fragment(mathml[:100_000])
    return root.text if root.select_one(">".join("*" * 100)) else _converted(root)


def _converted(math: Element) -> str:
    return _NEEDLESS_SPACE.sub(r"\1", _from_mathml(math))


def _name(node: Element) -> str:
    """Return the MathML element that a node is, or that MathJax 3 has drawn with it."""
    return node.attr("data-mml-node") or node.tag.removeprefix("mjx-").rpartition(":")[2]


def _operands(node: Element) -> Iterator[Element]:
    """Yield an element's MathML children, through the boxes that MathJax 3 puts around them."""
    for child in node:
        if not isinstance(child, Element) or (name := _name(child)).startswith("annotation"):
            continue
        if name.startswith("m") or name.lower() in ("texatom", "semantics", "none"):
            yield child
        elif name != "surd":
            yield from _operands(child)


def _token(node: Element, name: str) -> str:
    drawn = (each.attr("data-c") or (each.attr("class") or "")[5:] for each in node.select("[data-c],mjx-c"))
    codes = (re.match(r"1?[0-9A-F]{2,4}\b(?<!\bD[89A-F]..)", code) for code in drawn)
    text = node.text or unicodedata.normalize(
        "NFKC", "".join(chr(int(code[0], 16)) for code in codes if code)
    )
    if name in ("mtext", "ms"):
        return rf"\text{{{text}}}" if text.strip() else " "
    if _FUNCTIONS.fullmatch(text := text.strip()):
        return f"\\{text} "
    font = _FONTS.get(node.attr("mathvariant") or "", "mathrm" if len(text) > 1 and text.isalpha() else "")
    return f"\\{font}{{{text.translate(_SYMBOLS)}}}" if font else text.translate(_SYMBOLS)


def _from_mathml(node: Element) -> str:
    name = _name(node)
    if name in ("mi", "mn", "mo", "mtext", "ms"):
        return _token(node, name)
    operands, parts = list(_operands(node)), []
    for operand in operands:
        parts.append(_from_mathml(operand))
    if node.tag in ("mjx-msubsup", "mjx-munderover") and len(parts) == 3:
        # These are drawn from the top down.
        parts = [parts[index] for index in ((0, 2, 1) if name == "msubsup" else (1, 2, 0))]
    if name == "mover" and len(parts) == 2 and (accent := _ACCENTS.get(operands[1].text.strip())):
        return f"\\{accent}{{{parts[0]}}}"
    if name == "mfrac" and len(parts) == 2 and re.fullmatch(r"0[a-z]*", node.attr("linethickness") or ""):
        return rf"{{{parts[0]} \atop {parts[1]}}}"
    if name in _SHAPES and len(parts) == (3 if "{2}" in _SHAPES[name] else 2):
        if name in _SCRIPTED and not _ATOM.fullmatch(parts[0]):
            parts[0] = f"{{{parts[0]}}}"
        return _SHAPES[name].format(*parts)
    match name:
        case "msqrt":
            return rf"\sqrt{{{''.join(parts)}}}"
        case "mtable":
            return r"\begin{matrix}" + r" \\ ".join(parts) + r"\end{matrix}"
        case "mtr" | "mlabeledtr":
            return " & ".join(parts)
        case "mfenced":
            opening, closing = (node.attr("open", "(") or "", node.attr("close", ")") or "")
            inside = (node.attr("separators", ",") or "")[:1].join(parts)
            return opening.translate(_SYMBOLS) + inside + closing.translate(_SYMBOLS)
        case "mmultiscripts" if parts:
            names = [*map(_name, operands), "mprescripts"]
            middle = names.index("mprescripts")
            before = _scripts(parts[middle + 1 :])
            return f"{'{}' if before else ''}{before}{parts[0]}{_scripts(parts[1:middle])}"
        case "mphantom":
            return ""
        case "mspace":
            return " "
    return "".join(parts) if operands else node.text.strip()


def _scripts(parts: list[str]) -> str:
    """Write alternating subscripts and superscripts."""
    return "".join(f"{'_^'[index % 2]}{{{part}}}" for index, part in enumerate(parts) if part)
