"""Rust's hyper, and the h2 crate beneath it."""

from h2scope.catalogue import Product
from h2scope.diagnosis.calls import goaways

# fmt: off
PRODUCT = Product("hyper", rank=15, prints={"too_many_internal_resets": goaways.CONNECTION_CUT}, hints={
    "reset-budget": "hyper: max_local_error_reset_streams",
})
