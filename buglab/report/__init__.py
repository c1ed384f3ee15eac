"""Present results: the HTML pages, the Markdown summary, CSV, JSON and the terminal's table.

For a new page, put its curves into a `Charts`, extend `templates/base.html`, use the macros of
`parts.html`, and call `render_page`. `script_pages.py` has short examples.
"""
