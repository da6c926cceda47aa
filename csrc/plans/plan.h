// Every plan. Each driver is compiled for this list.
#pragma once

#include <variant>

#include "plans/blocks.h"
#include "plans/border.h"
#include "plans/packed.h"
#include "plans/slots.h"
#include "plans/within.h"

namespace ragged {

using Plan = std::variant<BorderPlan,                                 //
                          JoinPlan,                                   //
                          ToPaddedPlan<JoinedItems>,                  //
                          ToPaddedPlan<ListedItems>,                  //
                          TransposedPlan<ToPaddedPlan<ListedItems>>,  //
                          FromPaddedPlan,                             //
                          ReorderedPlan<FromPaddedPlan>,              //
                          ReorderedPlan<ToPaddedPlan<JoinedItems>>,   //
                          PackItemsPlan,                              //
                          UnpackItemsPlan<Even>,                      //
                          UnpackItemsPlan<Uneven>,                    //
                          StridePlan,                                 //
                          TurnPlan,                                   //
                          GatherRowsPlan,                             //
                          SpreadPlan,                                 //
                          InterleavePlan,                             //
                          TakeBlocksPlan,                             //
                          PadBlocksPlan,                              //
                          UnpadBlocksPlan,                            //
                          ToSlotsPlan,                                //
                          FromSlotsPlan,                              //
                          FromSlotsByRowPlan>;

}  // namespace ragged
