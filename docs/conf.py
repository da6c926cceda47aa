"""The site that ``make docs`` builds."""

project = "torch_ragged"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_heading_anchors = 2
autodoc_member_order = "bysource"
