"""The HTML reports: a page for each run, and a page, a CSV file and LaTeX tables that compare all runs.

Start with results.py, which reads a finished run's files, and pages.py, which fills the Jinja templates in
`templates/`. leaderboard.py and tables.py build the comparison with pandas. plots.py and gallery.py draw the figures.
"""
