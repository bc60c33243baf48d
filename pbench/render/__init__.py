"""Makes what people read: tables, progress, plots and the HTML page."""
