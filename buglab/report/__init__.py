"""Present results: the HTML pages, the Markdown summary, CSV, JSON and the terminal's table."""
