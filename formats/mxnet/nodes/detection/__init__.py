"""MXNet's detection operators as operator calls. vocabulary.py says what the tables mean."""

from collections.abc import Callable

from opswitch.formats.mxnet.nodes.detection import boxes, deformable, multibox, proposals, regions
from opswitch.registry.records import Attrs, Function

TRANSLATIONS: dict[str, Function] = {
    "ROIPooling": regions.roi_pooling,
    "_contrib_DeformableConvolution": deformable.convolution,
    "_contrib_ModulatedDeformableConvolution": deformable.modulated_convolution,
    "_contrib_MultiBoxDetection": multibox.detection,
    "_contrib_MultiBoxPrior": multibox.prior,
    "_contrib_MultiBoxTarget": multibox.target,
    "_contrib_PSROIPooling": regions.position_sensitive_pooling,
    "_contrib_Proposal": proposals.proposal,
    "_contrib_ROIAlign": regions.roi_align,
    "_contrib_bipartite_matching": boxes.bipartite_matching,
    "_contrib_box_decode": boxes.box_decode,
    "_contrib_box_encode": boxes.box_encode,
    "_contrib_box_iou": boxes.box_iou,
    "_contrib_box_nms": boxes.box_nms,
}
# The names without a prefix are from before these operators were part of MXNet.
SPELLINGS = {
    "ROIPooling": "_npx_roi_pooling",
    "_contrib_MultiBoxDetection": "MultiBoxDetection _npx_multibox_detection",
    "_contrib_MultiBoxPrior": "MultiBoxPrior _npx_multibox_prior",
    "_contrib_MultiBoxTarget": "MultiBoxTarget _npx_multibox_target",
    "_contrib_PSROIPooling": "PSROIPooling",
    "_contrib_Proposal": "Proposal MultiProposal _contrib_MultiProposal",
    "_contrib_ROIAlign": "ROIAlign",
    "_contrib_box_nms": "_contrib_box_non_maximum_suppression",
}
OUTPUT_COUNTS: dict[str, Callable[[Attrs], int]] = {
    "_contrib_MultiBoxTarget": lambda attrs: 3,
    "_contrib_Proposal": lambda attrs: 1 + attrs["output_score"],
    "_contrib_bipartite_matching": lambda attrs: 2,
    "_contrib_box_encode": lambda attrs: 2,
}
