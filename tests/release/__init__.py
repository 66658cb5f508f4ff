"""What release 4be1517 wrote and promised. record.py made the stored files, which never change."""

RELEASE = "4be1517"
