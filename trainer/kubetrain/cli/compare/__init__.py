"""`kubetrain compare`: how runs differ in their settings and their results."""
