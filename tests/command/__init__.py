"""End-to-end tests of the command, judged by the real frameworks."""
