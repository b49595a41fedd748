"""AWS's application and network load balancers."""

from h2scope.catalogue import Product

# fmt: off
PRODUCT = Product("awselb", header="awselb", rank=90, hints={
    "idle-timeout": "AWS ALB: idle_timeout",
    "tcp-idle-timeout": "AWS NLB: 350s",
})
