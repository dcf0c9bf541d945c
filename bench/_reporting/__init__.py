"""Results for people: tables, charts, a page and the terminal."""
