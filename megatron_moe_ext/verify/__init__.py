"""The self-check that users run on their own ranks. docs/guide/verify.md describes it."""
