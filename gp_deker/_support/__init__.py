"""What every part needs: checks, memory limits, warnings, and the private names and global state of other libraries."""
