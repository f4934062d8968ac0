"""A head knows one task or one form of outputs. `table` lists the heads.

Every detector's clean graph ends in the node of `nms.node`, even one that only sorts and cuts its rows. So
`nms.node.with_score_threshold` gives any of them at another score cut, as measuring mAP needs.
"""
