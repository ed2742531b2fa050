project = "robust_trainer"
extensions = ["sphinx.ext.autodoc"]
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
html_show_copyright = False
