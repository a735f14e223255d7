"""Tests of the default model's assumptions, and of the log's overlap."""
