"""A page's main text."""

from resiliparse.extract.html2text import extract_plain_text


def main_text(html: str) -> str:
    return extract_plain_text(html, main_content=True, alt_texts=False, list_bullets=False, comments=False)


def careful_text(html: str) -> str:
    import trafilatura

    return trafilatura.extract(html) or ""
