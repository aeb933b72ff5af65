"""Sphinx's settings, for `./dev docs`."""

project = "tfqueues"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_mock_imports = ["accelerate", "keras", "lightning", "torch", "transformers"]
autodoc_member_order = "groupwise"
# Otherwise a documented dataclass field would be listed twice.
napoleon_use_ivar = True
