"""AWS's application and network load balancers."""

from h2scope.catalogue import Product

# fmt: off
PRODUCT = Product("awselb", header="awselb", rank=90, hints={
    "idle-timeout": "AWS ALB: idle_timeout",
    "send-proxy": "AWS NLB: proxy_protocol_v2.enabled",
    "tcp-idle-timeout": "AWS NLB: 350s",
})
