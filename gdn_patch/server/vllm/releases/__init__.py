"""All that differs in code between releases. A row of the table names its binding."""
