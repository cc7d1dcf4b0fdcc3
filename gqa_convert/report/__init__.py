"""Results as tables and sentences, for the terminal, Markdown reports and model cards."""
