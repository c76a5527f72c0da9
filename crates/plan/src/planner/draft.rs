//! Joins the segments of several rules, each of which must see the outcome of those before it.

use super::picture::Picture;
use super::segment::Segment;
use crate::Step;

/// A segment that is being put together, and the cluster as it will be after the steps so far.
///
/// A draft is local to the function that makes it. Rules are given only its picture.
pub struct Draft<'a> {
    picture: Picture<'a>,
    segment: Segment,
}

impl<'a> Draft<'a> {
    pub fn starting_from(picture: &Picture<'a>) -> Self {
        Self { picture: picture.clone(), segment: Segment::default() }
    }

    pub fn picture(&self) -> &Picture<'a> {
        &self.picture
    }

    pub fn add(&mut self, segment: Segment) {
        self.picture.advance(&segment);
        self.segment.append(segment);
    }

    /// Adds one stage, unless there are no steps for it.
    pub fn stage(&mut self, steps: impl IntoIterator<Item = Step>) {
        self.add(Segment::of(steps));
    }

    pub fn finish(self) -> Segment {
        self.segment
    }
}
