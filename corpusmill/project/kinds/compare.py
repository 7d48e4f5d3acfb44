"""`compare`: which of several sources trains the better model."""

from corpusmill.project.kinds.base import Kind, Product, Stage
from corpusmill.project.settings.base import Name


class CompareSettings(Kind):
    STAGES = (Stage(name="compare", reads={"candidates": "source", "targets": "source"}, trains=True),)
    PRODUCT = Product(name="compare/{name}", reader="metrics", reported="files")

    candidates: list[Name]
    targets: list[Name] = []
