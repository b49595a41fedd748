from tests.support.chromium import browser, visit

__all__ = ["browser", "visit"]
