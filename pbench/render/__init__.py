"""What people read: tables, progress, plots and the HTML page."""
