"""The self-check that users run on their own ranks. docs/verify.md describes it."""
