"""A user's names in a picture."""

from matplotlib.text import Text


def keep_as_written(*texts: Text) -> None:
    """matplotlib would take what lies between two dollar signs for a formula."""
    for text in texts:
        text.set(parse_math=False, usetex=False)
