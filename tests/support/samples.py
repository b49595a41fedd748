"""Events with their uninteresting fields filled in."""

from h2scope import events


def reset(stream, **fields):
    usual = {"from_": "upstream", "code": "CANCEL", "code_value": 8, "method": "/a.B/C", "routine": False, "age_s": 1.0}
    return events.RstStream(stream=stream, **usual | fields)


def goaway(**fields):
    usual = {"from_": "upstream", "code": "NO_ERROR", "code_value": 0, "last_stream": 0, "debug": "", "routine": False}
    return events.Goaway(open_streams=[], open_count=0, refused_streams=[], refused_count=0, **usual | fields)
