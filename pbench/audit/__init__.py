"""Makes what is handed to others, which is exports, reports and figures, and verifies runs."""
