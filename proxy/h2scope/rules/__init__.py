"""The rule language, the rules in force, and what each of them matches."""
