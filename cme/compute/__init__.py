"""The feature matrix and the ridge solves. Nothing above knows how rows are read, or where."""
